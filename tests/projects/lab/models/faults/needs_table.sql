select id from public.late
