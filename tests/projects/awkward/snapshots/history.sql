{% snapshot history %}
{{ config(target_schema=target.schema, unique_key='id', strategy='timestamp', updated_at='seen') }}
select id, timestamp '2024-01-01' as seen from {{ ref('prices', v=1) }}
{% endsnapshot %}
