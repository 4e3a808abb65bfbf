{{ config(enabled=var('fault') == 'rewire') }} select 1 as id
