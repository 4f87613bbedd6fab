import sys
from pathlib import Path

from docs.generate.pages import all_pages, refresh

for page in [Path(name) for name in sys.argv[1:]] or all_pages():
    if refresh(page):
        print(f"Rewrote {page}")
