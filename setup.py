"""Hand the requirements and credits in settings.ini to setuptools."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

settings = ConfigParser()
settings.read_string(Path(__file__).with_name("settings.ini").read_text(encoding="utf-8"))


def lines(value: str) -> list[str]:
    return value.strip().splitlines()


setup(
    author=settings["metadata"]["author"],
    keywords=settings["metadata"]["keywords"].split(),
    classifiers=lines(settings["metadata"]["classifiers"]),
    install_requires=lines(settings["requirements"]["install"]),
    extras_require={name: lines(value) for name, value in settings["extras"].items()},
)
