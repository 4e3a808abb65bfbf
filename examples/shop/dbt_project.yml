name: shop
profile: shop
require-dbt-version: ">=1.10.5"

models:
  shop:
    staging:
      +materialized: view
    marts:
      +materialized: table
      +tags: [finance]
