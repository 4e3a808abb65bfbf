{{ config(materialized='ephemeral') }}
select id from {{ ref('shop', 'customers') }} union all select id from {{ ref('pkg', 'customers') }}
