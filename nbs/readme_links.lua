-- index.ipynb links to pages beside it, and README.md is one folder up.
function Link(link)
  if FORMAT ~= "html" and not (link.target:match("^#") or link.target:match("^%a+:")) then
    link.target = "nbs/" .. link.target
  end
  return link
end
