width: 192
depth: 2
heads: 12
