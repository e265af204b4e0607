# 25k made wider, with its 16 dimensions in each head.
width: 64
depth: 2
heads: 4
