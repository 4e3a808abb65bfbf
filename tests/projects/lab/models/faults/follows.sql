select id from {{ ref('needs_table') }}
