#!/usr/bin/env bats
# Priming TorchRec's tables: `iter`, and an optimizer for each table.

load helpers

BY_ROW=optim/sparse.embedding_bags.by_row.weight/by_row

# tables STATEMENTS: saves ./ckpt with the tables a (on two ranks) and b, and a dense weight at step 3. The statements
# fill `states` first.
tables() {
	forge "A, B = 'embedding_bags.a.weight', 'embedding_bags.b.weight'
model = {A: T([4, 4], ways=2), B: T([4, 4]), 'dense': T([2])}
states = {'dense': adam(model['dense']) | {'step': T([], [3])}}
optim = {'state': states}
def rmsprop(table, last): return {f'{table}.momentum1': T([4]), f'{table}.prev_iter': T([4], [0, last, 1, 0])}
$1
dcp('ckpt', {'model': model, 'optim': optim})"
}

iter_of_a() {
	ckptfs cat ckpt optim/embedding_bags.a.weight/a.iter.bin | numbers d8
}

# with_origin ORIGIN: the last two parts of the paths in ./ckpt.
with_origin() {
	ckptfs ls ckpt | columns origin path | sed -n "s,^$1 .*embedding_bags\.,,p" | xargs
}

takes_count() {
	tables "${1% -> *}"
	ckptfs prime ckpt
	equal "$(iter_of_a)" "${1#* -> }"
}

@test "iter is taken from the files where they determine it" {
	for_each takes_count \
		"states |= {A: rmsprop('a', 5), B: rmsprop('b', 6) | {'b.iter': T([1], [7], 'int64')}} -> 7 7" \
		"states |= {A: rmsprop('a', 2), B: rmsprop('b', 3)} -> 3 3"
}

needs_count() {
	tables "${1% -> *}"
	refused ckptfs prime ckpt
	says --step --inexact
	ckptfs prime --inexact ckpt
	equal "$(iter_of_a)" "${1#* -> }"
	ckptfs revert ckpt
	ckptfs prime --step 123456789 ckpt | grep -q 123456789
	equal "$(iter_of_a)" "123456789 123456789"
}

@test "where they do not, it takes --step or --inexact" {
	for_each needs_count \
		"states[A] = rmsprop('a', 6) -> 6 6" \
		"states[A] = rmsprop('a', 2) -> 3 3" \
		"states[A] = rmsprop('a', 3); del states['dense'] -> 3 3" \
		"states |= {A: rmsprop('a', 3), B: rmsprop('b', 3) | {'b.iter': T([2], [7, 8], 'int64')}} -> 8 8"
}

@test "a --step that the files contradict, or that is no count, is refused" {
	tables "states |= {A: rmsprop('a', 6), B: rmsprop('b', 6) | {'b.iter': T([1], [7], 'int64')}}"
	refused ckptfs prime --step 8 ckpt
	says differs
	rm -r ckpt
	tables "states[A] = rmsprop('a', 6)"
	for step in 5 -1 1e3 99999999999999999; do
		refused ckptfs prime --step "$step" ckpt
		says --step
	done
	exits 0 ckptfs prime --step 3 "$UNPRIMED/ckpt"
	says 'step has changed nothing'
	mkdir run
	mv ckpt run/step-1
	cp -r run/step-1 run/step-2
	refused mount_at mnt run --step 6
	says 'is a run'
}

@test "iter is primed as TorchRec saves it" {
	mount_case "$FIXTURES/torchrec-missing-iter"
	fails touch "mnt/${BY_ROW%/*}"
	problems_say --step
	ckptfs prime --step 3 "$FIXTURES/torchrec-missing-iter/ckpt"
	matches mnt "$FIXTURES/torchrec-rowwise-adagrad/expected.tsv"
}

adds_iter() {
	local ckpt=$FIXTURES/$1/ckpt
	equal "$(ckptfs info --json "$ckpt" | jq .counts.missing)" 0
	ckptfs prime --step 3 "$ckpt"
	equal "$(ckptfs sum "$ckpt" '*.iter')" "$(ckptfs sum "$FIXTURES/torchrec-rowwise-adagrad/ckpt" '*.iter')"
}

@test "--step adds iter to the tables of FBGEMM's Adams, which do not miss it" {
	for_each adds_iter torchrec-adam torchrec-partial-rowwise-adam
}

writes_by_rank() {
	mount_case "$FIXTURES/${1% *}"
	forge 'write("seven", T([1], [7], "int64").data)'
	cp seven "mnt/views/dim0=${1#* }/rank1/$BY_ROW.iter.bin"
	equal "$(numbers d8 <"mnt/$BY_ROW.iter.bin")" "7 7 7"
}

@test "one rank's write gives a new iter its count, for any number of ranks" {
	for_each writes_by_rank "torchrec-missing-iter "{2,3} "torchrec-adam 4"
}

@test "--like gives iter an element for each of the other job's shards" {
	tables "model[A] = T([4, 4], ways=3); states[A] = rmsprop('a', 1) | {'a.iter': T([3], [1, 1, 1], 'int64')}"
	mv ckpt like
	tables "states[A] = rmsprop('a', 5) | {'a.iter': T([2], [5, 5], 'int64')}"
	mv ckpt saved
	ckptfs export --like like saved export/dcp ckpt
	equal "$(iter_of_a)" "5 5 5"
	rm -r ckpt
	tables "states[A] = rmsprop('a', 5) | {'a.iter': T([2], [5, 6], 'int64')}"
	refused ckptfs export --like like ckpt export/dcp out
	says 'different counts' --inexact
}

@test "a table without state is not given another table's, or the dense optimizer's" {
	tables "states[A] = {'a.momentum1': T([4])}"
	exits 0 ckptfs prime --all --step 3 ckpt
	says 'embedding_bags.b.weight.*SGD' 'no state is missing'
	refused ckptfs prime ckpt model/embedding_bags.b.weight
	says --optimizer
	ckptfs prime --optimizer fbgemm_adagrad ckpt model/embedding_bags.b.weight
	equal "$(with_origin primed)$(with_origin missing)" b.weight/b.momentum1
	equal "$(ckptfs info --json ckpt | jq -r .optimizer)" fbgemm_rowwise_adagrad+fbgemm_adagrad
}

@test "a data-parallel table takes the dense optimizer that is named" {
	tables "states |= {A: {'a.momentum1': T([4])}, 'dense': {'step': T([], [3]), 'sum': T([2])}}"
	ckptfs prime --optimizer adam ckpt model/embedding_bags.b.weight
	equal "$(with_origin primed)" "b.weight/exp_avg b.weight/exp_avg_sq b.weight/step"
	equal "$(ckptfs info --json ckpt | jq .counts.missing)" 0
}

@test "saved groups tell a stateless table from a data-parallel one" {
	tables "C = 'embedding_bags.c.weight'
model[C], states[A] = T([4, 4]), {'a.momentum1': T([4])}
optim['param_groups'] = [{'lr': 1, 'params': [A]}, {'lr': 1, 'params': [B]}, adamw_group(['dense', C])]"
	equal "$(with_origin missing)" "c.weight/exp_avg c.weight/exp_avg_sq c.weight/step"
	ckptfs prime --optimizer fbgemm_rowwise_adagrad ckpt
	equal "$(with_origin primed)" "c.weight/exp_avg c.weight/exp_avg_sq c.weight/step"
}

@test "a table that has lost its first state is damage" {
	tables "states[A] = {'a.exp_avg_sq': T([4, 4])}"
	exits 1 ckptfs check ckpt
	says 'a.momentum1.*is lost'
}
