#!/usr/bin/env bats
# ckptfs stats.

load helpers

@test "the counts take in all values, and the rest only finite ones" {
	forge 'dcp("ckpt", {"model": {"w": T([7], [nan, inf, -inf, 0, -0.0, -6, 8], ways=3)}})'
	ckptfs stats ckpt >table
	equal "$(head -n 1 table | xargs)" "path dtype shape count nan inf zeros min max mean rms"
	equal "$(row model/w dtype shape count nan inf zeros min max mean rms <table)" "float32 [7] 7 1 2 2 -6 8 0.5 5"
}

@test "sums are accumulated in float64" {
	forge 'safetensors("a.safetensors", {"large": T([2], [3e38, 3e38]), "lossy": T([4], [2**30, 1, -(2**30), 1])})'
	ckptfs stats --json a.safetensors >rows.json
	json_has rows.json '(.[0].rms / 3e38 - 1 | fabs) < 1e-5 and .[1].mean == 0.5'
}

@test "every dtype agrees with od and awk" {
	case=$FIXTURES/dcp-dtypes-strides
	mount_case "$case"
	ckptfs stats --json "$case/ckpt" >rows.json
	for pair in bool:u1 int8:d1 uint8:u1 int16:d2 uint16:u2 int32:d4 uint32:u4 int64:d8 float64:f8 \
		bfloat16:f4 float8_e4m3fn:f4 float8_e5m2:f4; do
		path=model/zoo.as_${pair%:*} type=${pair#*:}
		# The .npy form widens what od cannot read.
		reference=$(tail -c $((45 * ${type#?})) "mnt/$path.npy" | numbers "$type" | awk '{
			min = max = $1
			for (i = 1; i <= NF; i++) { sum += $i; squares += $i * $i; if ($i < min) min = $i; if ($i > max) max = $i }
			printf "[%.17g, %.17g, %.17g, %.17g]", min, max, sum / NF, sqrt(squares / NF) }')
		json_has rows.json ".[] | select(.path == \"$path\") | [[.min, .max, .mean, .rms], $reference] | transpose
			| all((.[0] - .[1] | fabs) <= 1e-5 * (.[1] | fabs) + 1e-7)"
	done
	json_has rows.json 'length == 43 and all(.[] | select(.dtype | startswith("complex")); .count == 45 and .min >= 0)'
}

@test "a tensor with no finite value still gives valid JSON" {
	forge 'safetensors("a.safetensors", {"empty": T([0]), "lost": T([1], [nan])})'
	ckptfs stats --json a.safetensors >rows.json
	json_has rows.json 'map([.count, .nan, .mean]) == [[0, 0, null], [1, 1, null]]'
}

@test "the result does not depend on the number of threads" {
	forge 'dcp("ckpt", {"model": {"w": T([3000, 1001], seed=1, ways=5)}})'
	ckptfs stats --json --threads 1 ckpt >one
	json_has one '.[0].count == 3003000'
	for threads in 2 7; do
		ckptfs stats --json --threads $threads --state $threads ckpt | cmp - one
	done
}

@test "GLOBs, --sort and --top find the largest" {
	forge 'safetensors("a.safetensors", {name: T([1], [n]) for name, n in {"a1": 9, "a2": 100, "a3": 20, "b": 500}.items()})'
	equal "$(ckptfs stats --sort max --top 2 a.safetensors 'model/a*' | columns path | xargs)" "model/a2 model/a3"
	refused ckptfs stats --sort colour a.safetensors
	says colour rms
}

@test "damage is a failure that names the file, and the intact tensors are still shown" {
	refused ckptfs stats "$MISHAPS/dcp-rank-deleted/ckpt"
	says __3_0.distcp "^$(head -n 1 "$MISHAPS/dcp-rank-deleted/survivors.txt")\s"
}

@test "--sort puts a tensor with nothing finite first, and an empty one last" {
	forge 'torch_save("a.pt", {"a": T([0]), "b": T([2]), "c": T([2], [math.nan, math.inf])})'
	equal "$(ckptfs stats a.pt --sort max | columns path | xargs)" "model/c model/b model/a"
}

@test "--by gives a row for each rank, row or layer" {
	forge 'dcp("ckpt", training({
	    "h.2.a.weight": T([4, 2], ways=2, axis=1), "h.2.b.weight": T([2], [10, 20]), "h.10.a.weight": T([1], [-5])}, ["h.2.b.weight"]))'
	equal "$(ckptfs stats ckpt model/h.2.a.weight --by rank | columns rank shape min max | xargs)" "0 [4,1] 0 6 1 [4,1] 1 7"
	equal "$(ckptfs stats ckpt model/h.2.a.weight --by rank --as dim0=2 | columns rank min max | xargs)" "0 0 3 1 4 7"
	equal "$(ckptfs stats ckpt model/h.2.a.weight --by row --sort mean --top 2 | columns row shape mean | xargs)" "3 [2] 6.5 2 [2] 4.5"
	equal "$(ckptfs stats ckpt model '*/exp_avg' --by layer | columns path layer count max | paste -sd' ')" \
		"model/h.2.* h.2 10 20 model/h.10.* h.10 1 -5 optim/h.2.*/exp_avg h.2 2 1"
	refused ckptfs stats ckpt --by rank --as dtype=bfloat16
	says 'add a sharding term'
	refused ckptfs stats ckpt --by column
	says 'rank, row or layer'
}

@test "--by rank names a lost rank's file, and shows the other ranks" {
	refused ckptfs stats --by rank "$MISHAPS/dcp-rank-deleted/ckpt"
	says __3_0.distcp '^model/gate.weight\s0\s'
}

@test "a long table is whole as TSV and as JSON, and --top keeps the right rows of it" {
	forge 'safetensors("a.safetensors", {"w": T([20000, 2])})'
	equal "$(ckptfs stats a.safetensors --by row | columns row)" "$(seq 0 19999)"
	ckptfs stats a.safetensors --by row --json >rows.json
	json_has rows.json 'map(.row) == [range(20000)]'
	equal "$(ckptfs stats a.safetensors --by row --sort min --top 2 | columns row | xargs)" "0 1"
}
