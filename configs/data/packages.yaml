# The Python source of the installed packages, as bytes. Needs no download.
source: packages
max_tokens: 1e8
