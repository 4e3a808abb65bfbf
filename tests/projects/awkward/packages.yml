packages:
  - local: pkg
