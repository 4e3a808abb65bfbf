{{ config(pre_hook="{{ leave_note() }}") }}
select id, name from {{ ref('people') }}
{% if broken('customers') %} union all select 1, 'twice' {% endif %}
