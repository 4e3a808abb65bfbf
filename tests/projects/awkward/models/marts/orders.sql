{{ config(materialized='incremental', unique_key='id', alias='orders_' ~ var('label'), post_hook="{{ leave_note() }}") }}
select id, id * {{ 3 if broken('unit') else 2 }} as amount, '{{ env_var("SHOP_REGION", "none") }}' as region
from {{ ref('inlined_again') }}
