version: 2
models:
  - name: orders
    description: One row for each order.
    config:
      meta: {owner: Finance}
    columns:
      - name: order_id
        description: The order's number in the till.
        data_tests: [unique, not_null]
      - name: total
        description: In euros.
  - name: daily_revenue
    description: What was sold each day, up to the var `day`.
