{{ config(materialized='incremental', incremental_strategy='microbatch', unique_key='id',
          event_time='at', batch_size='day', begin=var('begin', '2024-01-01')) }}
select id, at, 1 / divisor as ratio, clock_timestamp() as built from {{ source('raw', 'events') }}
