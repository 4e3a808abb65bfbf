{# Reads the whole graph, and a source that the parse cannot see. #}
{% if execute %}
  select '{{ graph.nodes.values() | selectattr("resource_type", "eq", "model") | map(attribute="unique_id") | sort | join(",") }}' as models,
    {{ tojson(graph.sources.values() | list) | length > 100 }} as has_sources, {{ selected_resources | length }} as selected,
    '{{ source("erp", "unseen").identifier }}' as unseen
{% else %} select 1 {% endif %}
