select 1 where {{ broken('alone') }}
