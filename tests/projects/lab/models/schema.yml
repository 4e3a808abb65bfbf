sources:
  - name: loaded
    schema: analytics
    tables: [{name: people}]
  - name: raw
    schema: public
    loaded_at_field: at
    tables:
      - name: events
        config: {event_time: at}
        freshness: {error_after: {count: 1, period: day}}
      - name: recent
        freshness: {warn_after: {count: 1, period: hour}, error_after: {count: 1, period: day}}
seeds:
  - name: people
    description: "</script><script>alert(1)</script>"
    columns:
      - name: id
        data_tests:
          - unique: {name: people_unique, config: {severity: warn, store_failures: true}}
