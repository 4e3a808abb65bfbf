select day, count(*) as orders, sum(total) as revenue
from {{ ref('orders') }}
where day <= '{{ var("day", "9999-12-31") }}'
group by day
