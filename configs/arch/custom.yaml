# @package _global_
# Set arch.factory=module.function. Any other key under arch is an argument of that function.
arch: {factory: null}
# As usual, unless the model comes trained. It then gets neither.
loss: {z_loss: auto}
optim: {weight_decay: auto}
run: {compile: false}
