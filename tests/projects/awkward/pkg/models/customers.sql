{{ config(alias='pkg_customers') }} select 7 as id
