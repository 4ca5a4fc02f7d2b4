include: choose.yaml
task: capitals_write
output_type: generate_until
doc_to_choice: null
doc_to_target: " {{choices[answer]}}"
generation_kwargs: {until: [".", ","], max_gen_toks: 16, temperature: 0}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
