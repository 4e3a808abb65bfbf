select id, 2 as version from {{ ref('prices', v=1) }}
