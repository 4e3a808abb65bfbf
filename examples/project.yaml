apiVersion: kubedbt.dev/v1alpha1
kind: DbtProject
metadata: {name: shop, namespace: analytics}
spec:
  source:
    git: {url: https://git.example.com/data/shop.git, ref: main}
    interval: 1m
  image: registry.example.com/dbt-postgres:1.11
  # PGHOST, PGUSER, PGPASSWORD and PGDATABASE, for the project's own profiles.yml.
  envFrom: [{secretRef: {name: warehouse}}]
