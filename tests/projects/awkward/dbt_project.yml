name: shop
profile: shop
vars:
  broken: []
  label: default
on-run-start:
  - "create table if not exists {{ target.schema }}.hooks (hook text, detail text)"
  - "{{ note_start() }}"
on-run-end:
  - "{{ note_end(results, schemas) }}"
models:
  shop:
    marts:
      +materialized: table
      +schema: marts
