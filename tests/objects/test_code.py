"""Installed code is told from the user's, wherever pip has put it."""

from fastai_xla.objects.code import is_users


def test_a_package_from_pip_install_target_beside_the_users_own_files(tmp_path, monkeypatch):
    def install(name, *files):
        (info := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (info / "RECORD").write_text("".join(f"{file},sha256=0,1\n" for file in files))

    install("wheel", "wheel/__init__.py", "wheel/part.py")
    install("editable", "__editable__.editable-1.0.pth")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")
    files = "wheel/part.py", "editable/__init__.py", "mine.py"
    assert [is_users(str(tmp_path / file)) for file in files] == [False, True, True]
