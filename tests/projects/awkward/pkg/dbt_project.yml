name: pkg
