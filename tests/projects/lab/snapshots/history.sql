{% snapshot history %}
{{ config(target_schema=target.schema, unique_key='id', strategy='check', check_cols='all') }}
select distinct id from {{ ref('people') }}
{% endsnapshot %}
