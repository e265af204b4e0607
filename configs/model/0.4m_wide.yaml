width: 128
depth: 2
heads: 8
