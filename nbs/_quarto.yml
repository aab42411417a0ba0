project:
  type: website
  # The other notebooks are the library's source, and stay out of the site.
  render: [index.ipynb, api.ipynb, self_test.ipynb, architecture.md, contributing.md, tutorials/, guide/]

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    tbl-colwidths: false
    code-overflow: wrap
    grid:
      body-width: 1000px
      margin-width: 180px
    format-links: false

filters: [readme_links.lua]

website:
  page-navigation: true
  navbar:
    background: primary
    search: true
  sidebar:
    style: docked

metadata-files: [nbdev.yml, sidebar.yml]
