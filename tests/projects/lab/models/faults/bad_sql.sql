select nmae
