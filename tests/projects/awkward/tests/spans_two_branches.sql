select id from {{ ref('prices') }} join {{ ref('orders') }} using (id) where {{ broken('pair') }}
