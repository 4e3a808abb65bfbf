{% macro quoted(text) %}'{{ text | string | replace("'", "''") }}'{% endmacro %}

{% macro note_results(results, schemas) %}
  {% for schema in schemas %} grant usage on schema {{ schema }} to public; {% endfor %}
  insert into {{ target.schema }}.hooks values ('end', {{ 'missing' if var('fault') == 'end' else quoted(invocation_id) }})
  {% for result in results %}, ('result', '{{ result.node.name }} {{ result.status }}'){% endfor %}
{% endmacro %}

{% macro keep(text) %}
  {% do run_query("create table public.kept as select " ~ quoted(text) ~ "::text; commit") %}
{% endmacro %}
