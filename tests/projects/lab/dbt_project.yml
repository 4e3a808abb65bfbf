name: shop
profile: shop
vars: {text: plain, fault: ""}
on-run-start:
  - "create table if not exists {{ target.schema }}.hooks (hook text, detail text)"
  - "insert into {{ target.schema }}.hooks values ('start', {{ 'missing' if var('fault', '') == 'start' else quoted(invocation_id) }})"
on-run-end:
  - "{{ note_results(results, schemas) }}"
models:
  shop:
    +materialized: table
