# OLMo 2 itself also has norm=rmsnorm_full.
norm: rmsnorm
norm_place: after
mlp: swiglu
