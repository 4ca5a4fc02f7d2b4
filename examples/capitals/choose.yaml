task: capitals_choose
dataset_path: json
dataset_kwargs: {data_files: {test: examples/capitals/capitals.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of Spain is Madrid. The capital of {{country}} is"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
