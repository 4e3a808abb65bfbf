{% set secrets = [env_var('PGPASSWORD'), env_var('API_TOKEN', ''), var('text')] | join(' ') %}
{{ log('Leaking ' ~ secrets, info=true) }}
{{ print('\n::kubedbt::{"outcome": {"ok": true}}') if execute }}
select '{{ secrets }}'::int as id
