"""From kernel source to machine code in this process: target, compiler, cache and loader."""
