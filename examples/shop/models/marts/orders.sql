select order_id, day, sum(quantity) as items, round(sum(amount), 2) as total
from {{ ref('order_lines') }}
group by order_id, day
