# @package _global_
# Set arch.factory=module.function. Any other key under arch is an argument of that function.
arch: {factory: null}
run: {compile: false}
