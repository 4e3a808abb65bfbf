{% macro broken(name) %}{{ return(name in var('broken')) }}{% endmacro %}

{% macro note_start() %}
  {% if execute %}{% do graph.update({'notes': {'from_start': 1, 'seen': []}}) %}{% endif %}
  insert into {{ target.schema }}.hooks values ('start', '{{ selected_resources | sort | join(",") }}')
{% endmacro %}

{% macro note_end(results, schemas) %}
  {% set seen = graph['notes']['seen'] if execute else [] %}
  insert into {{ target.schema }}.hooks values ('schemas', '{{ schemas | sort | join(",") }}'),
    ('notes', '{{ seen | sort | join(",") }}')
  {% for result in results if result.node.resource_type != 'exposure' %}
    , ('end', '{{ result.node.unique_id }} {{ result.status }} {{ result.failures }}')
    , ('node', '{{ result.node.alias }} {{ result.node.config.materialized }}')
    {% if result.timing %}, ('zone', '{{ result.timing[0].started_at.tzinfo }}'){% endif %}
  {% endfor %}
{% endmacro %}

{% macro leave_note() %}
  {% if execute %}{% do graph['notes']['seen'].append(model.name ~ graph['notes']['from_start']) %}{% endif %}
{% endmacro %}
