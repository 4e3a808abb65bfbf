select p.id from {{ ref('prices') }} p join {{ ref('start') }} using (id)
