select id from {{ ref('orders') }} {% if broken('sql') %} where no_such_column {% endif %}
