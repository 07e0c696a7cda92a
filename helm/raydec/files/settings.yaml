# Written by deploy/generate.py. `all` lists raydec's settings. `binding` lists those that can't change
# in place, because a request can't move between replicas that differ in one.
all: [model, revision, chat_template, generation_config, tp, pp, expert_parallel, decode_context_parallel, quantize,
  activation_dtype, drafter, drafters, drafter_tp, draft_context, draft_last_tap, draft_first_row, depth, max_depth,
  answer_index_tokens, verifier, max_model_len, kv_cache_tokens, kv_cache_dtype, resident_tokens, max_batch_tokens,
  max_running, prefix_cache, host_cache_gb, state_snapshots, kernels, disable_fast_paths, threads, host, port, address,
  drafter_mode, swap_drafters, learn, learn_disk_gb, learn_workers, learn_resource, ranks_per_host, routers, router_resource,
  min_replicas, max_replicas, scale_down_seconds, first_token_goal_ms, previous_deployment, drain_seconds, hang_seconds,
  step_target_ms, max_queue, max_wait_seconds, body_memory_mb, body_timeout_seconds, api_key, api_keys_file, separate_caches,
  admin_key, served_model_name, response_store_mb, response_store_seconds, event_ids, cors_origins, record_rounds,
  stream_interval_ms]
binding: [model, revision, tp, pp, expert_parallel, decode_context_parallel, quantize, activation_dtype, drafters,
  verifier, max_model_len, kv_cache_tokens, kv_cache_dtype, resident_tokens, kernels]
