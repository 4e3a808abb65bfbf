select order_id, day, products.name as product, quantity, quantity * price_cents / 100.0 as amount
from {{ ref('sales') }} as sales
join {{ ref('products') }} as products on products.id = sales.product_id
