{{ config(schema='own', alias='at_' ~ modules.datetime.datetime.now().strftime('%H%M%S%f')) }}
select '{{ invocation_id }}'::text as invocation, '{{ run_started_at.isoformat() }}'::text as started,
  count(*) as people
from {{ source('loaded', 'people') }}
