{{ config(post_hook="insert into {{ target.schema }}.hooks values ('post', {{ quoted(env_var('REGION', '')) }})") }}
select *, '{{ invocation_id }}'::text as own_invocation, {{ quoted(var('text')) }}::text as text
from {{ ref('first') }}
{% if var('fault') == 'rewire' %} cross join {{ ref('people') }} {% endif %}
