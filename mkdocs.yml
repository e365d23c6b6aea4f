# `tests/run.sh -e docs` builds the site into build/site, and fails on a broken link.
site_name: gpu-share
site_description: Run many programs on a few GPUs
site_dir: build/site
use_directory_urls: false # so that it can be read from the disk
strict: true
theme:
  name: readthedocs
  highlightjs: false # it would be loaded from another host
extra_css:
  - site.css
hooks:
  - docs/site_hooks.py
exclude_docs: |
  site_hooks.py
  __pycache__/
not_in_nav: /checkout/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
  - Guides:
      - caps.md
      - processor.md
      - profiling.md
      - containers.md
      - ci.md
      - server.md
      - batch.md
      - ocrd.md
  - More from a card:
      - Borrow for the peak: bursts.md
      - idle.md
      - throughput.md
      - Small jobs side by side: mps.md
  - Help:
      - troubleshooting.md
      - glossary.md
  - Reference:
      - commands.md
      - settings.md
      - python.md
      - pytest.md
      - batch-lists.md
      - compose.md
      - formats.md
      - placement.md
      - learning.md
      - swapping.md
      - host-memory.md
      - frameworks.md
      - Changelog: checkout/CHANGELOG.md
  - Evidence:
      - escapes.md
      - measurements.md
      - verified.md
  - For developers:
      - writing-an-adapter.md
      - architecture.md
      - development.md
