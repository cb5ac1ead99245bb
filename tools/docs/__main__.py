from . import ROOT
from .pages import pages, pictures

for name, text in (pages() | pictures()).items():
    (ROOT / name).write_text(text, encoding="utf-8", newline="\n")
