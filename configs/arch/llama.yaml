norm: rmsnorm
mlp: swiglu
