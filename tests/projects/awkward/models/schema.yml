version: 2
sources:
  - name: erp
    schema: raw
    tables:
      - name: people
        loaded_at_field: loaded_at
        freshness: {error_after: {count: 1, period: day}}
        columns: [{name: id, data_tests: [not_null]}]
      - name: unseen
models:
  - name: customers
    description: "Has {{ '{{ braces }}' }}, $(commands) and <script>alert(1)</script>."
    columns: [{name: id, data_tests: [unique]}]
  - name: inlined
    columns: [{name: id, data_tests: [not_null]}]
  - name: orders
    columns:
      - name: id
        data_tests:
          - relationships: {to: "ref('shop', 'customers')", field: id, config: {severity: warn}}
          - accepted_values: {values: [1, 2, 3, 7, "{{ var('label') | length }}"], quote: false, config: {store_failures: true}}
  - name: prices
    latest_version: 2
    versions: [{v: 1, config: {alias: old_prices}}, {v: 2}]
  - name: retired
    columns: [{name: id, data_tests: [unique]}]
unit_tests:
  - name: doubles
    model: orders
    overrides: {macros: {is_incremental: false}}
    given: [{input: "ref('inlined_again')", format: sql, rows: "select 4 as id"}]
    expect: {format: sql, rows: "select 4 as id, 8 as amount, 'north' as region"}
exposures:
  - {name: board, type: dashboard, owner: {name: Finance}, depends_on: ["ref('report')"]}
