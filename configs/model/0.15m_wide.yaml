width: 80
depth: 2
heads: 5
