#version 450
// Uses each instruction and function that the translation through naga allows.
layout(local_size_x = 2) in;
layout(binding = 0) readonly buffer In { float x[]; };
layout(binding = 1) buffer Out { float y[]; };
layout(push_constant) uniform Push { float a; };

struct Pair { mat3 m; vec4 v; };
shared uint words[5];
uint next = 0;

void put(float v) { y[next++] = v; }
void put(vec3 v) { put(v.x); put(v.y); put(v.z); }
void swap(inout float p, inout float q) { float t = p; p = q; q = t; }
bool noted() { put(77); return true; }
int sign_of(int i) { if (i < 0) return -1; else return 1; }

void main() {
    uint lane = gl_LocalInvocationIndex, u = uint(x[2]) + lane, w = uint(x[3]);
    atomicAdd(words[0], u); atomicMax(words[1], u); atomicOr(words[2], u);
    atomicMin(words[3], u); atomicAnd(words[4], u);
    barrier();
    if (lane > 0) return;
    for (int k = 0; k < 5; k++) put(words[k]);

    float f = x[0], g = x[1];
    int i = -int(x[2]), j = int(x[3]);
    put(i + j); put(i - j); put(i * j); put(i / j); put(-i % j); put(u / w); put(u % w); put(x.length());
    put((0x7fffffff - j) % j); put(vec3((ivec2(0x7ffffff3, j) % (j + 7)).xyx));
    float many[3][70]; many[2][j] = 4; put(many[2][j] + many[1][j]);
    put(u << w); put(u >> 1); put(i >> 1); put(u & w); put(u | w); put(u ^ w); put(~i);
    put(bitCount(u)); put(bitfieldReverse(u) >> 24); put(floatBitsToUint(f) >> 20); put(sign_of(i));
    put(abs(i)); put(min(i, j)); put(max(i, j)); put(min(u, w)); put(max(u, w));
    put(vec3(i == j, i != j, i < j)); put(vec3(i <= j, i > j, i >= j));
    put(vec3(u < w, u <= w, u > w)); put(vec3(u >= w, f == g, f < g)); put(vec3(f <= g, f > g, f >= g));
    bool yes = f < 0, no = g < 0;
    put(vec3(yes && no, yes || no, !yes)); put(vec3(no && noted(), yes || noted(), yes && noted()));
    put(vec3(any(bvec2(yes, no)), all(bvec2(yes, no)), -f * a / g - 1));
    put(vec3(abs(f), floor(f), ceil(f))); put(vec3(trunc(f), fract(f), roundEven(f)));
    put(vec3(sqrt(g), inversesqrt(g), exp(f))); put(vec3(exp2(f), log(g), log2(g)));
    put(vec3(pow(g, f), sin(f), cos(f))); put(vec3(tanh(f), min(f, g), max(f, g)));
    put(vec3(clamp(f, -1, g), mix(f, g, 0.25), step(f, g))); put(fma(f, g, a));

    vec3 p = vec3(f, g, a), q = p.zxy * 3;
    swap(q.x, q.z);
    Pair pair = Pair(mat3(p, q, p * q), vec4(q, 1));
    put(pair.m * p); put(p * pair.m); put((pair.m * transpose(pair.m))[1]); put(pair.v.wzy);
    put(vec3(dot(p, q), length(p), distance(p, q))); put(normalize(p)); put(cross(p, q));
    int turns = 0;
    do { if (++turns == 2) continue; if (turns == 9) break; put(turns); } while (turns < j);
}
